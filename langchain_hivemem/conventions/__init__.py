"""What every part does the same way: arguments, time, users, text, URLs, progress and display."""
