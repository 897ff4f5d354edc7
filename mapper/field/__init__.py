"""Field plots and trees, and the tables and outlines that describe them."""
