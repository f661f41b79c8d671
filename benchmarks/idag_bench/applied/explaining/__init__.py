"""`idag explain`: measures what a run left out and what its model uses, and renders a page."""
