"""What reaches the terminal and the disk: text, progress, files and plots."""
