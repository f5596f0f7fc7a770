"""A mainloop for each format of weights."""
