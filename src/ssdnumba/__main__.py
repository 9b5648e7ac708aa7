import sys

from ssdnumba.cli import main

if __name__ == "__main__":
    sys.exit(main())
