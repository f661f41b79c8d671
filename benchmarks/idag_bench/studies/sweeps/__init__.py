"""`idag sweep`: methods × held-out domains × seeds × draws, each an ordinary run."""
