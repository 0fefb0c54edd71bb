"""The mathematics: families, penalties, and the cost that they make."""
