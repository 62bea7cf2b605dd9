import sys

from impasto.engine.distributed.process import main

main(sys.argv[1])
