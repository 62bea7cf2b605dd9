import sys

from impasto.engine.process import main

main(sys.argv[1])
