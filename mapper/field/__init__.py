"""Field plots and the tables and outlines that describe them."""
