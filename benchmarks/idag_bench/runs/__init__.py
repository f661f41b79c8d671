"""One run: its data, its training, its scores, its folder, and predicting with it."""
