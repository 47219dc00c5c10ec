"""The answers in words and pictures: for the console, and as an HTML page."""
