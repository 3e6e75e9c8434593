import os

# The models are tiny, and a second thread would only spin against the other test processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
