import os

# The models are tiny, and tests run side by side: more threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
