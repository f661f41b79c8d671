"""From examples to batches: through tf.data, or through NumPy for arrays in memory."""
