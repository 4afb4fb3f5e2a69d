"""What every process needs: safe writing of files, process set-up, and keeping secrets out of output."""
