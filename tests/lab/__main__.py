"""Builds the lab's images ahead of time."""

import argparse
import sys

from . import HOST_PACKAGES, CommandFailed, images, missing_requirements, training, vm_image


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    parser.add_argument("--release", choices=images.RELEASES, default=images.DEFAULT_RELEASE)
    parser.add_argument("--vm", action="store_true", help="also build the virtual machine's disk")
    parser.add_argument("--training", action="store_true", help="also build the wheelhouse and environment")
    parser.add_argument("--host-packages", action="store_true", help="only list the Debian packages needed")
    options = parser.parse_args()
    if options.host_packages:
        print(*HOST_PACKAGES, sep="\n")
        return
    if reasons := missing_requirements(vm=options.vm):
        sys.exit("\n".join(reasons))
    try:
        images.layers(options.release, preinstalled=True)
        if options.vm:
            vm_image.image(options.release)
        if options.training:
            training.binds(options.release)
    except CommandFailed as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
