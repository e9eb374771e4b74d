//! Verifies a server's certificate as curl and libpq do.
//!
//! rustls follows the rules of the web PKI. Certificates from plain `openssl` commands break three
//! of them: they are self-signed with `CA:TRUE`, are X.509 version 1, or have the host only in
//! their common name. This verifier accepts those. It still checks the validity period, purpose and
//! host name, and the server must still prove that it has the private key.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        VerifierBuilderError, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs::default_provider},
    pki_types::{
        CertificateDer, CertificateRevocationListDer, ServerName, SignatureVerificationAlgorithm,
        SubjectPublicKeyInfoDer, UnixTime,
    },
    server::ParsedCertificate,
};
use x509_cert::{
    Certificate, TbsCertificate, Version,
    crl::CertificateList,
    der::{Decode, Encode, asn1::BitString, oid::AssociatedOid},
    ext::pkix::{
        BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName,
        name::GeneralName,
    },
    spki::ObjectIdentifier,
};

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
const SERVER_AUTHENTICATION: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.1");
const MAX_INTERMEDIATE_COUNT: usize = 6;

/// When a common name can match the host.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NameRule {
    /// The last common name applies, if no alternative name is a DNS name or an IP address.
    Curl,
    /// The first common name applies, if no alternative name has the host's type.
    Libpq,
}

#[derive(Debug)]
pub struct TrustPolicy {
    web_verifier: Arc<WebPkiServerVerifier>,
    private_roots: Vec<Certificate>,
    /// `None` if revocation is not checked.
    revocation_lists: Option<Vec<CertificateList>>,
    name_rule: Option<NameRule>,
}

impl TrustPolicy {
    /// `private_roots` come from the user's own files, and `roots` includes them. The host name is
    /// not verified if `name_rule` is `None`.
    pub fn new(
        roots: RootCertStore,
        private_roots: &[CertificateDer<'_>],
        revocation_lists: Vec<CertificateRevocationListDer<'static>>,
        name_rule: Option<NameRule>,
    ) -> Result<Self, VerifierBuilderError> {
        let provider = default_provider().into();
        Ok(Self {
            revocation_lists: (!revocation_lists.is_empty()).then(|| {
                revocation_lists.iter().filter_map(|list| Decode::from_der(list).ok()).collect()
            }),
            web_verifier: WebPkiServerVerifier::builder_with_provider(roots.into(), provider)
                .with_crls(revocation_lists)
                .enforce_revocation_expiration()
                .build()?,
            private_roots: private_roots.iter().filter_map(parse_certificate).collect(),
            name_rule,
        })
    }

    /// Whether `leaf` is a private root, or is of version 1 and has a chain to one. rustls can
    /// verify neither.
    fn trusts_privately(
        &self,
        leaf: &Certificate,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> bool {
        if self.private_roots.contains(leaf) {
            return self.is_unrevoked(leaf, leaf, now);
        }
        if leaf.tbs_certificate.version != Version::V1 {
            return false;
        }
        let intermediates: Vec<_> = intermediates
            .iter()
            .take(MAX_INTERMEDIATE_COUNT)
            .filter_map(parse_certificate)
            .collect();
        let mut current = leaf;
        for depth in 0..=intermediates.len() {
            let fields = &current.tbs_certificate;
            let is_issuer = |issuer: &Certificate| {
                issuer.tbs_certificate.subject == fields.issuer
                    && !has_name_constraints(issuer)
                    && is_issued_by(issuer, fields, &current.signature)
                    && self.is_unrevoked(current, issuer, now)
            };
            if self.private_roots.iter().any(is_issuer) {
                return true;
            }
            let mut candidates = intermediates.iter();
            match candidates.find(|ca| can_issue(&ca.tbs_certificate, depth, now) && is_issuer(ca))
            {
                Some(issuer) => current = issuer,
                None => break,
            }
        }
        false
    }

    /// If revocation is checked, `issuer` must have a current list, and none with `certificate`.
    fn is_unrevoked(&self, certificate: &Certificate, issuer: &Certificate, now: UnixTime) -> bool {
        let Some(lists) = &self.revocation_lists else { return true };
        let fields = &certificate.tbs_certificate;
        let mut has_current_list = false;
        for CertificateList { tbs_cert_list: list, signature, .. } in lists {
            if list.issuer == fields.issuer && is_issued_by(issuer, list, signature) {
                let mut entries = list.revoked_certificates.iter().flatten();
                if entries.any(|entry| entry.serial_number == fields.serial_number) {
                    return false;
                }
                has_current_list |= list
                    .next_update
                    .is_none_or(|time| time.to_unix_duration().as_secs() > now.as_secs());
            }
        }
        has_current_list
    }

    /// Name constraints are enforced only on alternative names, so they rule out the common name
    /// of an issued certificate.
    fn allows_common_name(&self, leaf: &Certificate, intermediates: &[CertificateDer<'_>]) -> bool {
        self.private_roots.contains(leaf)
            || !self.private_roots.iter().any(has_name_constraints)
                && intermediates.iter().all(|intermediate| {
                    parse_certificate(intermediate).is_some_and(|ca| !has_name_constraints(&ca))
                })
    }
}

#[derive(Debug)]
pub struct CertificateVerifier {
    policy: Option<TrustPolicy>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl CertificateVerifier {
    /// A `policy` of `None` accepts every certificate, as `sslmode=require` does with no root file.
    pub fn new(policy: Option<TrustPolicy>) -> Self {
        Self { policy, algorithms: default_provider().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};

        let Some(policy) = &self.policy else { return Ok(ServerCertVerified::assertion()) };
        let verifier = &policy.web_verifier;
        let result =
            verifier.verify_server_cert(end_entity, intermediates, name, ocsp_response, now);
        let Err(error) = result else { return result };
        let Some(certificate) = parse_certificate(end_entity) else { return Err(error) };
        let fields = &certificate.tbs_certificate;
        // The web verifier checks the name only after it has accepted the chain.
        if !matches!(
            error,
            Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })
        ) {
            if !policy.trusts_privately(&certificate, intermediates, now) {
                return Err(error);
            }
            check_validity(fields, now)?;
            check_purpose(fields)?;
        }
        if let Some(rule) = policy.name_rule {
            if has_alternative_host(fields, name, rule)?
                || !policy.allows_common_name(&certificate, intermediates)
            {
                verify_server_name(&ParsedCertificate::try_from(end_entity)?, name)?;
            } else {
                check_common_name(fields, name, rule)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(key) = extract_unsupported_key(certificate) else {
            return crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms);
        };
        // In TLS 1.2 a scheme does not fix the curve, and so maps to several algorithms.
        let is_valid = self.algorithms.mapping.iter().any(|(scheme, algorithms)| {
            *scheme == signed.scheme && is_signed_by(&key, message, signed.signature(), algorithms)
        });
        is_valid
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(key) = extract_unsupported_key(certificate) else {
            return crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms);
        };
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse_certificate(certificate: &CertificateDer<'_>) -> Option<Certificate> {
    Certificate::from_der(certificate).ok()
}

fn encode_key(certificate: &Certificate) -> Option<SubjectPublicKeyInfoDer<'static>> {
    Some(certificate.tbs_certificate.subject_public_key_info.to_der().ok()?.into())
}

/// Returns the key of a certificate that rustls cannot parse, such as one of version 1.
fn extract_unsupported_key(
    certificate: &CertificateDer<'_>,
) -> Option<SubjectPublicKeyInfoDer<'static>> {
    ParsedCertificate::try_from(certificate).err()?;
    encode_key(&parse_certificate(certificate)?)
}

fn has_name_constraints(certificate: &Certificate) -> bool {
    certificate.tbs_certificate.filter::<NameConstraints>().next().is_some()
}

/// Whether `fields` describe a valid CA that may have `depth` other CAs below it.
fn can_issue(fields: &TbsCertificate, depth: usize, now: UnixTime) -> bool {
    let known_extensions = [BasicConstraints::OID, KeyUsage::OID, ExtendedKeyUsage::OID];
    let mut extensions = fields.extensions.iter().flatten();
    let Ok(Some((_, constraints))) = fields.get::<BasicConstraints>() else { return false };
    constraints.ca
        && constraints.path_len_constraint.is_none_or(|limit| depth <= limit.into())
        && fields
            .get::<KeyUsage>()
            .is_ok_and(|usage| usage.is_none_or(|(_, bits)| bits.key_cert_sign()))
        && extensions.all(|field| !field.critical || known_extensions.contains(&field.extn_id))
        && check_validity(fields, now).is_ok()
        && check_purpose(fields).is_ok()
}

fn is_issued_by(issuer: &Certificate, content: &impl Encode, signature: &BitString) -> bool {
    let algorithms = default_provider().signature_verification_algorithms.all;
    let (Some(key), Ok(message)) = (encode_key(issuer), content.to_der()) else { return false };
    is_signed_by(&key, &message, signature.raw_bytes(), algorithms)
}

fn is_signed_by(
    key: &SubjectPublicKeyInfoDer<'_>,
    message: &[u8],
    signature: &[u8],
    algorithms: &[&dyn SignatureVerificationAlgorithm],
) -> bool {
    let Ok(key) = webpki::RawPublicKeyEntity::try_from(key) else { return false };
    algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
}

fn check_validity(fields: &TbsCertificate, now: UnixTime) -> Result<(), CertificateError> {
    let not_before = UnixTime::since_unix_epoch(fields.validity.not_before.to_unix_duration());
    let not_after = UnixTime::since_unix_epoch(fields.validity.not_after.to_unix_duration());
    if now < not_before {
        Err(CertificateError::NotValidYetContext { time: now, not_before })
    } else if now > not_after {
        Err(CertificateError::ExpiredContext { time: now, not_after })
    } else {
        Ok(())
    }
}

fn check_purpose(fields: &TbsCertificate) -> Result<(), CertificateError> {
    match fields.get::<ExtendedKeyUsage>().map_err(|_| CertificateError::BadEncoding)? {
        Some((_, ExtendedKeyUsage(purposes))) if !purposes.contains(&SERVER_AUTHENTICATION) => {
            Err(CertificateError::InvalidPurpose)
        }
        _ => Ok(()),
    }
}

/// Whether an alternative name overrides the common name.
fn has_alternative_host(
    fields: &TbsCertificate,
    server_name: &ServerName<'_>,
    rule: NameRule,
) -> Result<bool, CertificateError> {
    let extension = fields.get::<SubjectAltName>().map_err(|_| CertificateError::BadEncoding)?;
    let names = extension.map(|(_, SubjectAltName(names))| names).unwrap_or_default();
    let is_address = matches!(server_name, ServerName::IpAddress(_));
    Ok(names.iter().any(|name| match name {
        GeneralName::DnsName(_) => rule == NameRule::Curl || !is_address,
        GeneralName::IpAddress(_) => rule == NameRule::Curl || is_address,
        _ => false,
    }))
}

fn check_common_name(
    fields: &TbsCertificate,
    server_name: &ServerName<'_>,
    rule: NameRule,
) -> Result<(), CertificateError> {
    let attributes = fields.subject.0.iter().flat_map(|component| component.0.iter());
    let mut names = attributes.filter(|attribute| attribute.oid == COMMON_NAME);
    let common_name = if rule == NameRule::Curl { names.next_back() } else { names.next() };
    let common_name =
        common_name.map(|name| String::from_utf8_lossy(name.value.value()).into_owned());
    if common_name.as_ref().is_some_and(|name| is_name_match(name, server_name, rule)) {
        return Ok(());
    }
    let (expected, presented) = (server_name.to_owned(), common_name.into_iter().collect());
    Err(CertificateError::NotValidForNameContext { expected, presented })
}

/// A wildcard matches the first label of a DNS name. curl requires two labels after it.
fn is_name_match(common_name: &str, server_name: &ServerName<'_>, rule: NameRule) -> bool {
    let host = server_name.to_str();
    match (common_name.strip_prefix("*."), server_name) {
        (Some(domain), ServerName::DnsName(_))
            if rule == NameRule::Libpq || domain.contains('.') =>
        {
            host.split_once('.').is_some_and(|(_, parent)| parent.eq_ignore_ascii_case(domain))
        }
        _ => host.eq_ignore_ascii_case(common_name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_common_name_matches_its_host_or_one_wildcard_label() {
        for (common_name, host, expected) in [
            ("LocalHost", "localhost", true),
            ("127.0.0.1", "127.0.0.1", true),
            ("*.shop.test", "hooks.shop.test", true),
            ("*.shop.test", "shop.test", false),
            ("*.shop.test", "a.hooks.shop.test", false),
            ("*.test", "shop.test", false),
            ("*.0.0.1", "127.0.0.1", false),
            ("localhost", "127.0.0.1", false),
        ] {
            let is_match = is_name_match(common_name, &host.try_into().unwrap(), NameRule::Curl);
            assert_eq!(is_match, expected, "{common_name} {host}");
        }
    }
}
