from impasto.captioning.process import main

main()
