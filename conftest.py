import os

# Tests run in parallel processes, which slow each other badly if each also starts threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"
