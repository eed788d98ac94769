#!/bin/sh
# Writes the videos here: four seconds at 25 frames a second, in forms that OpenCV cannot write.
make() { ffmpeg -v error -y -f lavfi -i testsrc2=d=4:s=32x32:r=25 "$@"; }
make -c:v libvpx -b:v 20k -auto-alt-ref 1 -lag-in-frames 16 -pass 1 -f null -
make -c:v libvpx -b:v 20k -auto-alt-ref 1 -lag-in-frames 16 -pass 2 hidden-frames.webm
make -f lavfi -i sine=d=6 -c:v libvpx-vp9 -b:v 10k -b:a 6k -live 1 live-with-longer-sound.webm
make -vf "select='lt(t,1)+not(mod(n,5))'" -fps_mode vfr -c:v libx264 varying-rate.mkv
rm ffmpeg2pass-0.log
