"""`Feed.publish`: the engine writes the describe function, so it knows what that reads."""
