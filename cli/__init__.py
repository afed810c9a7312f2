"""The `handgrad` command. Only `main.main` is public."""
