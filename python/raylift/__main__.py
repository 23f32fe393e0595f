import os
import sys

from raylift._binary import environment, find_binary

os.execve(find_binary(), ["raylift", *sys.argv[1:]], environment())
