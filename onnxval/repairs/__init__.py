"""`onnxval repair`: the fewest nodes to leave in float32 for which a float16 or int8 model's results hold."""
