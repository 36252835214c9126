"""`jg demo`: one small language model, trained with torch and then with these kernels."""
