#!/bin/sh
# One step of `git bisect run`: is the checked-out commit as good as GOOD?
#
#   git bisect start BAD GOOD
#   git bisect run sh /outside/step.sh GOOD /outside/suite.py [options of attnbench compare]
#
# Keep this file and the suite outside the repository, where no checkout can change them, and give
# GOOD as a hash, a tag or a branch, never relative to HEAD.
good=$1
shift
scratch=$(mktemp -d) || exit 255
trap 'rm -rf "$scratch"' EXIT

attnbench compare "$@" --rev "$good" --gate --out "$scratch/record"
case $? in
  0) exit 0 ;;           # good
  1) exit 1 ;;           # bad: slower, or another output or token
  2 | 3 | 4) exit 125 ;; # skip: it does not build or load, is undecided, or crashes
  *) exit 255 ;;         # stop bisecting: interrupted, or attnbench itself failed
esac
