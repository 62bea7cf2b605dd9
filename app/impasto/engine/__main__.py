import sys

from impasto.engine.main import lose_output_that_does_not_fit, main

lose_output_that_does_not_fit()
main(sys.argv[1])
