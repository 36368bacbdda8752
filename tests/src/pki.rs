//! Throw-away certificates.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ureq::tls::{Certificate, RootCerts};

use crate::dial::http_client;
use crate::{Host, Response, scratch};

/// A certificate authority.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    file: PathBuf,
}

/// A certificate and its key, as PEM files.
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Authority {
    pub fn generate() -> Self {
        Self::with_key(KeyPair::generate().unwrap())
    }

    /// Its private key, from which [`Self::import`] makes the same trust anchor in another process.
    pub fn export(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    pub fn import(exported: &str) -> Self {
        Self::with_key(KeyPair::from_pem(exported).unwrap())
    }

    fn with_key(key: KeyPair) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "lab");
        let issuer = CertifiedIssuer::self_signed(params, key).unwrap();
        let file = scratch::file("ca", issuer.pem());
        Self { issuer, file }
    }

    /// Its own certificate, as a PEM file.
    pub fn file(&self) -> &Path {
        &self.file
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// Issues a certificate that names exactly `ips`.
    pub fn issue(&self, ips: &[IpAddr]) -> Identity {
        let names: Vec<_> = ips.iter().map(IpAddr::to_string).collect();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(names)
            .unwrap()
            .signed_by(&key, &self.issuer);
        Identity {
            certificate: scratch::file("certificate", certificate.unwrap().pem()),
            key: scratch::file("key", key.serialize_pem()),
        }
    }

    /// An HTTP client that trusts only this authority. It connects from the calling thread's host.
    pub fn client(&self) -> ureq::Agent {
        let root = Certificate::from_der(self.issuer.der()).to_owned();
        http_client(RootCerts::new_with_certs(&[root]))
    }
}

impl Host {
    /// Makes an HTTPS GET, and verifies the server against `authority` and the URL's host.
    pub fn https_get(&self, url: &str, authority: &Authority) -> io::Result<Response> {
        let client = authority.client();
        self.run(|| Response::read(client.get(url).call()))
    }
}
