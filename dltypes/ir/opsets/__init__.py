"""Write a graph at another opset. `conversion.py` is the pass, and the other files its rules."""
