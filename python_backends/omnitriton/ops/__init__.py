"""The operations that layers are written over: plain and fused, behind one dispatch."""
