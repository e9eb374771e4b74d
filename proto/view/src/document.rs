//! The HTML document around every view.

use maud::{DOCTYPE, Markup, PreEscaped, html};

/// Allows no external resource, and no script except the live page's own.
pub const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; \
    img-src data:; script-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'";
const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 32 32'\
    %3E%3Crect width='32' height='32' rx='8' fill='%234f46e5'/%3E%3Cpath d='M9 17l5 5 9-11' \
    fill='none' stroke='white' stroke-width='3.5' stroke-linecap='round' stroke-linejoin='round'\
    /%3E%3C/svg%3E";

/// Renders a complete page. `toolbar` appears at the right of the top bar, and the rules of
/// `stylesheet` follow the shared ones.
pub fn render_styled_document(
    title: &str,
    home_url: &str,
    stylesheet: &'static str,
    toolbar: Markup,
    content: Markup,
) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Hookproof" }
                link rel="icon" href=(ICON);
                style { (PreEscaped(include_str!("style.css"))) (PreEscaped(stylesheet)) }
            }
            body {
                header .bar { a .brand href=(home_url) { img src=(ICON) alt=""; "Hookproof" } (toolbar) }
                (content)
            }
        }
    };
    page.into_string()
}
