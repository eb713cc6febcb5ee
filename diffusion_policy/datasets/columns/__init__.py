"""What a column is, by its name, its shape and its values."""
