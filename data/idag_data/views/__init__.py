"""Views that are stored on disk: a user's own, and those that `idag views` learned."""
