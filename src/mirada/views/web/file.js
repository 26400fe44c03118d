// A page that holds all its data.

start();
