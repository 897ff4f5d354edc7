"""Models of the lidar variables: hierarchical Bayesian, mixed and linear regression, and the random forest."""
