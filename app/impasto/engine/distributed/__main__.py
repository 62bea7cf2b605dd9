import sys

from impasto.engine.distributed.main import main

main(sys.argv[1])
