"""`idag explain`: what a run left out, what it uses, and the page that shows it."""
