"""The tables of chips and recipes, and the hardware rules between them."""
