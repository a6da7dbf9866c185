"""Products with blocks of columns, and the dense steps that algorithms share."""
