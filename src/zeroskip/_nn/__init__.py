"""What an accelerated model is made of at run time: packed layers, and the fused code that calls them."""
