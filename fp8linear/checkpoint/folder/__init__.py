"""A model's folder: finding and reading its files, and replacing them safely."""
