"""Output to the terminal and the disk: text, progress bars, files, plots and pages."""
