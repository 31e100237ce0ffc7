//! The TLS options of a database's URL, as libpq or MySQL's client spells them. The drivers know them only in part.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mysql::{ClientIdentity, SslOpts};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use url::form_urlencoded;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Mode {
    Disable,
    #[default]
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Default)]
pub struct TlsOptions {
    mode: Mode,
    root: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl TlsOptions {
    /// Gives the URL without these options. Paths are relative to `folder`.
    pub fn take_from(url: &str, folder: &Path) -> Result<(String, Self)> {
        let host_at = url.find('@').unwrap_or(0);
        let (base, query) =
            url[host_at..].find('?').map_or((url, ""), |at| (&url[..host_at + at], &url[host_at + at + 1..]));
        let (mut options, mut kept, mut system_roots) = (Self::default(), Vec::new(), false);
        for pair in query.split('&') {
            let Some((name, value)) = form_urlencoded::parse(pair.as_bytes()).next() else { continue };
            let name = name.replace('-', "");
            let value = if name == "sslmode" { value.to_lowercase().replace('_', "-").into() } else { value };
            match (&*name, &*value) {
                ("sslmode", "disable" | "disabled") => options.mode = Mode::Disable,
                ("sslmode", "allow" | "prefer" | "preferred") => options.mode = Mode::Prefer,
                ("sslmode", "require" | "required") => options.mode = Mode::Require,
                ("sslmode", "verify-ca") => options.mode = Mode::VerifyCa,
                ("sslmode", "verify-full" | "verify-identity") => options.mode = Mode::VerifyFull,
                ("sslmode", _) => {
                    return Err(Error::usage("sslmode is disable, prefer, require, verify-ca or verify-full"));
                }
                ("sslrootcert", "system") => system_roots = true,
                ("sslrootcert" | "sslca", path) => options.root = Some(folder.join(path)),
                ("sslcert", path) => options.certificate = Some(folder.join(path)),
                ("sslkey", path) => options.key = Some(folder.join(path)),
                _ => kept.push(pair),
            }
        }
        // Anyone can get a certificate from a public authority, so with those the name must be checked too.
        if system_roots || (options.mode == Mode::VerifyCa && options.root.is_none()) {
            options.mode = Mode::VerifyFull;
        }
        Ok((format!("{base}?{}", kept.join("&")), options))
    }

    pub fn mode(&self) -> SslMode {
        match self.mode {
            Mode::Disable => SslMode::Disable,
            Mode::Prefer => SslMode::Prefer,
            _ => SslMode::Require,
        }
    }

    /// None for a connection without TLS.
    pub fn for_mysql(&self) -> Option<SslOpts> {
        let identity = self.certificate.clone().zip(self.key.clone());
        // The driver trusts the public authorities beside any other, so the name must always be checked.
        let options = SslOpts::default()
            .with_client_identity(identity.map(|(certificate, key)| ClientIdentity::new(certificate, key)))
            .with_root_cert_path(self.root.clone())
            .with_danger_accept_invalid_certs(self.root.is_none() && self.mode < Mode::VerifyCa);
        (self.mode != Mode::Disable).then_some(options)
    }

    pub fn connector(&self) -> Result<MakeRustlsConnect> {
        let trusted = match &self.root {
            Some(path) => Some(certificates(path)?),
            None => (self.mode == Mode::VerifyFull).then(|| rustls_native_certs::load_native_certs().certs),
        };
        let roots = trusted.map(|certificates| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates);
            roots
        });
        let provider = Arc::new(aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Verifier { roots, check_name: self.mode == Mode::VerifyFull, algorithms };
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(Error::bug)?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        Ok(MakeRustlsConnect::new(match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let private = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
                builder
                    .with_client_auth_cert(certificates(certificate)?, private)
                    .map_err(|error| unreadable(key, error))?
            }
            _ => return Err(Error::usage("give both sslcert and sslkey, or neither")),
        }))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|error| unreadable(path, error))
}

fn unreadable(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::usage(format!("cannot use {}: {error}", path.display()))
}

/// Checks as much as the mode asks for. With no roots, the connection is encrypted but the server is not identified.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

type Checked<T> = std::result::Result<T, rustls::Error>;

impl Verifier {
    /// rustls cannot read an X.509 version 1 certificate, which libpq takes where it does not identify the server.
    fn unless_unreadable(
        &self,
        certificate: &CertificateDer,
        verify: impl FnOnce() -> Checked<HandshakeSignatureValid>,
    ) -> Checked<HandshakeSignatureValid> {
        let is_excused = self.roots.is_none() && ParsedCertificate::try_from(certificate).is_err();
        if is_excused { Ok(HandshakeSignatureValid::assertion()) } else { verify() }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Checked<ServerCertVerified> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, self.algorithms.all)?;
            if self.check_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.unless_unreadable(certificate, || verify_tls12_signature(message, certificate, signed, &self.algorithms))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.unless_unreadable(certificate, || verify_tls13_signature(message, certificate, signed, &self.algorithms))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
