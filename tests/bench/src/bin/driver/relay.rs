//! Puts distance between the consumers and the broker.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Passes connections on until the process ends. It uses threads, since tokio's timers tick in
/// whole milliseconds.
pub fn start(from: &str, to: String, round_trip: Duration) -> io::Result<()> {
    let listener = TcpListener::bind(from)?;
    let join = move |near: TcpStream| {
        let far = TcpStream::connect(&to)?;
        delay(near.try_clone()?, far.try_clone()?, round_trip / 2)?;
        delay(far, near, round_trip / 2)
    };
    // A client whose connection fails here reports that itself.
    thread::spawn(move || listener.incoming().flatten().for_each(|near| drop(join(near))));
    Ok(())
}

fn delay(mut from: TcpStream, mut to: TcpStream, time: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, chunks) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 20];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + time, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&chunk)?;
        }
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}
