"""Any source of lidar to cleaned points in whole millimetres."""
