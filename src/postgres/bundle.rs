//! A connection's stream, in which each run of COPY rows is wrapped as one message.
//!
//! PostgreSQL sends a message for each row, and the driver spends more on a message than decoding the row takes. It lets
//! only its TLS connector near the socket, so this poses as one, and negotiates TLS itself.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_postgres::Socket;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::either::Either;

const COPY_DATA: u8 = b'd';
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const READ_BYTES: usize = 64 << 10;

type Tls = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;

/// The first whole message in some bytes: its tag, its content, and the bytes after it.
#[inline]
fn first_message(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let ([tag, length @ ..], rest) = bytes.split_first_chunk::<5>()?;
    let (content, rest) = rest.split_at_checked((u32::from_be_bytes(*length) as usize).saturating_sub(4))?;
    Some((*tag, content, rest))
}

/// The messages of a binary COPY in what the driver gave: one, or a bundle. No row starts as a message does, since none
/// has so many columns.
#[inline]
pub fn unbundle(mut given: &[u8]) -> impl Iterator<Item = &[u8]> {
    let alone = (given.first() != Some(&COPY_DATA)).then(|| std::mem::take(&mut given));
    alone
        .into_iter()
        .chain(std::iter::from_fn(move || first_message(given).map(|(_, row, rest)| (given = rest, row).1)))
}

/// The driver must be told that TLS is required and direct, so that it hands over the socket untouched.
#[derive(Clone)]
pub struct Bundler {
    pub mode: SslMode,
    pub tls: MakeRustlsConnect,
    pub host: String,
}

impl MakeTlsConnect<Socket> for Bundler {
    type Stream = Bundled;
    type TlsConnect = Self;
    type Error = io::Error;

    fn make_tls_connect(&mut self, host: &str) -> io::Result<Self> {
        Ok(Self { host: host.to_owned(), ..self.clone() })
    }
}

impl TlsConnect<Socket> for Bundler {
    type Stream = Bundled;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Bundled>>;

    fn connect(mut self, mut socket: Socket) -> Self::Future {
        Box::pin(async move {
            let has_tls = self.mode != SslMode::Disable && {
                socket.write_all(&SSL_REQUEST).await?;
                socket.read_u8().await? == b'S'
            };
            let stream = match has_tls {
                true => {
                    let tls = MakeTlsConnect::<Socket>::make_tls_connect(&mut self.tls, &self.host)
                        .map_err(io::Error::other)?;
                    Either::Left(tls.connect(socket).await?)
                }
                false if self.mode == SslMode::Require => return Err(io::Error::other("server does not support TLS")),
                false => Either::Right(socket),
            };
            Ok(Bundled { stream, buffer: vec![0; READ_BYTES], given: 0, whole: 0, filled: 0, header: Bytes::new() })
        })
    }
}

pub struct Bundled {
    stream: Either<Tls, Socket>,
    buffer: Vec<u8>,
    /// Of the buffer: what has been passed on, what is being passed on, and what has been read.
    given: usize,
    whole: usize,
    filled: usize,
    /// What is still to be passed on of a wrapping message's header.
    header: Bytes,
}

impl Bundled {
    /// Marks off the next message, or run of rows, if one is there whole.
    fn advance(&mut self) -> bool {
        let waiting = &self.buffer[self.whole..self.filled];
        let Some((tag, _, mut rest)) = first_message(waiting) else { return false };
        if tag == COPY_DATA {
            while let Some((COPY_DATA, _, after)) = first_message(rest) {
                rest = after;
            }
            self.header = [&[COPY_DATA][..], &((waiting.len() - rest.len() + 4) as u32).to_be_bytes()].concat().into();
        }
        self.whole = self.filled - rest.len();
        true
    }
}

impl AsyncRead for Bundled {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.given == this.whole && !this.advance() {
            if this.whole > 0 {
                this.buffer.copy_within(this.whole..this.filled, 0);
            }
            (this.filled, this.given, this.whole) = (this.filled - this.whole, 0, 0);
            this.buffer.resize(this.filled + READ_BYTES, 0);
            let mut room = ReadBuf::new(&mut this.buffer[this.filled..]);
            ready!(Pin::new(&mut this.stream).poll_read(context, &mut room))?;
            if room.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            this.filled += room.filled().len();
        }
        let header = this.header.len().min(out.remaining());
        out.put_slice(&this.header[..header]);
        this.header.advance(header);
        let content = (this.whole - this.given).min(out.remaining());
        out.put_slice(&this.buffer[this.given..][..content]);
        this.given += content;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Bundled {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl TlsStream for Bundled {
    fn channel_binding(&self) -> ChannelBinding {
        if let Either::Left(tls) = &self.stream { tls.channel_binding() } else { ChannelBinding::none() }
    }
}
