//! Stands before PostgreSQL, and injects faults at each statement.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use super::proxy::{Fault, Seen};
use super::{Scene, port};

/// A refusal and a lost reply both end the connection: the one before the server hears, the other once it has answered.
pub fn before_postgres(scene: &mut Scene, decide: impl FnMut(&Seen) -> Fault + Send + 'static) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = format!("{}/postgres?sslmode=disable&", listener.local_addr().unwrap().port());
    scene.postgres = scene.postgres.replace(&format!("{}/postgres?", port(15432)), &own);
    let decide = Arc::new(Mutex::new(decide));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let decide = decide.clone();
            thread::spawn(move || relay(&client, &|seen| decide.lock().unwrap()(seen)));
        }
    });
}

fn relay(client: &TcpStream, decide: &dyn Fn(&Seen) -> Fault) -> io::Result<()> {
    let (server, is_deaf) = (TcpStream::connect(("127.0.0.1", port(15432)))?, AtomicBool::new(false));
    [client, &server].iter().try_for_each(|end| end.set_nodelay(true))?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut buffer, mut from, mut to) = ([0; 1 << 16], &server, client);
            while let Ok(length @ 1..) = from.read(&mut buffer)
                && !is_deaf.load(Ordering::Relaxed)
                && to.write_all(&buffer[..length]).is_ok()
            {}
            client.shutdown(Shutdown::Both)
        });
        let requests = || {
            (&server).write_all(&message(client, 0)?)?;
            loop {
                let message = message(client, 1)?;
                // A query, a statement to prepare, and the end of a COPY.
                match b"QPc".contains(&message[0]).then(|| decide(&seen(&message))) {
                    Some(Fault::Refuse(_)) => return io::Result::Ok(()),
                    Some(Fault::LoseReply) => is_deaf.store(true, Ordering::Relaxed),
                    _ => {}
                }
                (&server).write_all(&message)?;
            }
        };
        requests().ok();
        server.shutdown(Shutdown::Both)
    })
}

/// Only the first message has no tag before its length.
fn message(mut from: &TcpStream, tag_bytes: usize) -> io::Result<Vec<u8>> {
    let mut message = vec![0; tag_bytes + 4];
    from.read_exact(&mut message)?;
    message.resize(tag_bytes + u32::from_be_bytes(message[tag_bytes..].try_into().unwrap()) as usize, 0);
    from.read_exact(&mut message[tag_bytes + 4..]).map(|()| message)
}

/// Its first words stand for a path.
fn seen(message: &[u8]) -> Seen {
    let words: Vec<_> = message[5..].split(u8::is_ascii_whitespace).take(20).map(String::from_utf8_lossy).collect();
    let line = format!("{}/{}", char::from(message[0]), words.join("/"));
    Seen { line, body: message[5..].to_vec().into(), authorization: None, condition: None }
}
