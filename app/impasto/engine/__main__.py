import sys

from impasto.engine.main import main

main(sys.argv[1])
