//! The WebAssembly module's imports and exports. `web/src/engine.js` is their other side.

use std::cell::RefCell;
use std::io::{self, Read, Seek, SeekFrom};

use super::Engine;
use crate::api::Monitor;

// Sizes of files are floats, which JavaScript's numbers are. Each pointer comes with the length that it is valid for.
#[link(wasm_import_module = "page")]
unsafe extern "C" {
    fn read_message(into: *mut u8, length: usize);
    fn write_reply(from: *const u8, length: usize);
    /// From the file that comes with the message. Gives the count of bytes, or -1 for a failure.
    fn read_file(offset: f64, into: *mut u8, length: usize) -> isize;
    fn report_panic(from: *const u8, length: usize);
    safe fn report_progress(done: usize, total: usize);
}

struct DroppedFile {
    size: u64,
    position: u64,
}

impl Read for DroppedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the page writes within the buffer.
        let count = unsafe { read_file(self.position as f64, buffer.as_mut_ptr(), buffer.len()) };
        let count =
            usize::try_from(count).map_err(|_| io::Error::other("the browser cannot read it; choose it again"))?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for DroppedFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.size.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

thread_local! {
    static ENGINE: RefCell<Engine> = RefCell::default();
}

/// Reads one message, and writes its reply.
#[unsafe(no_mangle)]
extern "C" fn reply(message_length: usize, file_size: f64) {
    std::panic::set_hook(Box::new(|panic| {
        let text = panic.to_string();
        // SAFETY: the page reads within the text.
        unsafe { report_panic(text.as_ptr(), text.len()) }
    }));
    let mut message = vec![0; message_length];
    // SAFETY: the page writes within the message.
    unsafe { read_message(message.as_mut_ptr(), message.len()) };
    let file = DroppedFile {
        size: file_size as u64,
        position: 0,
    };
    let monitor = Monitor::new().on_progress(|progress| report_progress(progress.done, progress.total));
    let reply = ENGINE
        .with_borrow_mut(|engine| engine.reply(&message, file, &monitor))
        .to_string();
    // SAFETY: the page reads within the reply.
    unsafe { write_reply(reply.as_ptr(), reply.len()) }
}
