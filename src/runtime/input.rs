//! A file that a command is given to read.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// `-` is the standard input.
pub fn open_input(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}
