"""Handing a trained model over: a folder that plain transformers or PEFT loads, checked against the trained policy."""
