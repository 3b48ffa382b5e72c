"""The manual: its code runs and prints what it shows, and its links lead somewhere."""
