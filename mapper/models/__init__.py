"""Models from lidar variables to forest attributes, and their validation."""
