"""`patch(unpad=True)`: each layer runs on the real tokens alone, and all between the layers stays padded."""
