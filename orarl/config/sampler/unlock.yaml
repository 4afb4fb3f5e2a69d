name: unlock
